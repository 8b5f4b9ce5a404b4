"""When a call goes to Triton. Importing these modules does not import it."""
