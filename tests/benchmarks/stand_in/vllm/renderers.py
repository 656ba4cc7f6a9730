from collections import namedtuple

ChatParams = namedtuple("ChatParams", "chat_template_kwargs")
