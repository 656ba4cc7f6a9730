"""How large a structure may be, and what checking an answer may take."""

# A schema's JSON text, a pattern or a grammar.
MAX_GRAMMAR_CHARS = 500_000
# Compiling takes time that grows with the square of each of these.
MAX_GBNF_RULES = 2000
MAX_PROPERTIES = 2000
MAX_OPTIONAL_PARTS = 3000
# With no required one between them. Any may come next, so each adds to the time of a mask.
MAX_OPTIONAL_PROPERTIES = 1000
# One answer against its schema: CPU time, and the checking process's memory.
MAX_CHECK_SECONDS = 2
MAX_CHECK_BYTES = 1_000_000_000
