"""One reader for each checkpoint format. `detect.py` picks among them."""
