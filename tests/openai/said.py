"""Tools, and what the tiny model is made to say of them."""

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in "ab"]


def call_text(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


THOUGHT = "<think>\nAsk both.\n</think>"
BOTH_CALLS = f"{THOUGHT}\n\nI will.\n{call_text('a', 'Oslo')}\n{call_text('b', 'Rome')}"


def after_both_calls():
    """The chat that a loop has made, once both calls have their results."""
    calls = [
        {"function": {"name": name, "arguments": {"city": city}}}
        for name, city in (("a", "Oslo"), ("b", "Rome"))
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "I will.", "tool_calls": calls},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "sun"},
    ]
