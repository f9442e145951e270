"""`kvxferd doctor`: checks a node, and gives the fix for each finding."""
