"""From the JSON of speed.py and scaling.py to Markdown and plots."""
