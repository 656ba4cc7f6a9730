"""How large a structure may be."""

# A schema's JSON text, a pattern or a grammar.
MAX_GRAMMAR_CHARS = 500_000
# Compiling takes time that grows with the square of each of these.
MAX_GBNF_RULES = 2000
MAX_PROPERTIES = 2000
MAX_OPTIONAL_PARTS = 3000
