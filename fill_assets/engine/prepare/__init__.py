"""Internal: matching copies to rows, the rules of a fill, and the receipt."""
