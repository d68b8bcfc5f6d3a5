"""Runs GPU kernel source on the host, through the host C++ compiler."""
