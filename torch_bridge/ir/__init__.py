"""The graph that the stages hand to each other: its form, its operators and its dtypes."""
