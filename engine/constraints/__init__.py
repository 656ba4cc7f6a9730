"""What a choice may say next: grammars, option lists, required phrases."""
