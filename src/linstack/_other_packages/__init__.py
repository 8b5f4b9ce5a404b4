"""Recognises other packages' classes, without importing them."""
