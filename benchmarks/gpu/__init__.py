"""What linstack does on a GPU: counted without one, and checked and timed on one."""
