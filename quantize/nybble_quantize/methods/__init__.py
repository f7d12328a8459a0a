"""A method is a pure function from a weight [N, K] in fp32 and its input statistics to a packed weight.

Rows are independent, so a caller may pass them in any chunks.
"""
