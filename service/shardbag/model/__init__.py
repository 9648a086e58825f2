"""What a model is: its tables, the plan that places their rows, and how ids become rows."""
