"""A forward pass as a list of ops, which the fast back ends record once, fuse and replay.

To add an op: declare it in `Backend`, define it in `reference`, give it a class in ops.py and a method in
recording.py, and give each fast back end a case for that class.
To add a fused kernel: give the back end's fusion.py a class and a case in its `merge`, and the back end a case for it.
"""
