"""The `torch` backend: a step in torch's operators, for whatever no kernel can take.

work.py is the loop over buckets, and task.py is what it does to each member. The other files give
those two their numbers (decide.py), their tensors (member.py, bundle.py) and their speed.
"""
