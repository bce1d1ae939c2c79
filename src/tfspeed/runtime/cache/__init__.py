"""Remember what the pure part of a map gave for each example.

The cache sits where the work was and looks examples up by the values that the work starts from.
So no stage moves, the order stays whatever it was, and a cache that is part full is of use.
"""
