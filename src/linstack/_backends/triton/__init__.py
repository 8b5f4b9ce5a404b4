"""The Triton kernels. Importing any of these modules imports Triton.

On Python 3.10, Triton refuses to compile a function that names `typing.Any`, even as an annotation.
"""
