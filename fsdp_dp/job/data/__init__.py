"""The job's data: `sources` yields rows, `fields` checks them, and `records` keeps and splits them.

No message from here quotes the data, whose column names may be a first row.
"""
