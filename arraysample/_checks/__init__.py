"""Checks on arguments, and the errors that say what is wrong with one."""
