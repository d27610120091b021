"""A call as several programs, around the steps that only Python can do.

The model's code really runs. Its calls of torch's functions wait in a queue, and give tensors that
have no values yet. When Python needs one, the queue becomes an ordinary compiled call, a segment.
"""
