"""What an export needs besides the merge: its drift, its card and its upload."""
