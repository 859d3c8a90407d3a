"""A result as the page, the picture and the trace see it.

A scene grows with the stages and steps, never with the cores: a core's memory map and a link's load are looked up in
tables that whole rows or columns of cores share.
"""
