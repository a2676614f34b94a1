"""Internal: the comment_attributes file."""
