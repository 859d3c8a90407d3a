"""A scene is the data of a result, prepared for the page, the picture and the trace.

A scene grows with the stages and steps, never with the cores: a core's memory map and a link's load are looked up in
tables that whole rows or columns of cores share.
"""
