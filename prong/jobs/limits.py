"""How large a job and its answer may be. The engine has limits of its own."""

MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_BAD_WORDS = 10_000
MAX_FORCED_GROUPS = 64
MAX_FORCED_ALTERNATIVES = 64
MAX_PHRASE_CHARS = 1024
MAX_PROCESSOR_CALLS = 16
# In a prompt. Checking so many takes 60 ms.
MAX_TOKEN_IDS = 2**20
# The allowed ids, or the stop ids: more than any vocabulary has.
MAX_TOKEN_SET = 300_000
# All of a text that is to be truncated is tokenised, so the context does not bound it.
MAX_TRUNCATED_PROMPT_CHARS = 4_000_000
# The prompts of one OpenAI call, times n or best_of.
MAX_CALL_CHOICES = 4096
MAX_TOOLS = 1024
# In one object. Each is compared with every known name.
MAX_UNKNOWN_FIELDS = 128

MAX_OPTIONS = 1_000_000
MAX_OPTION_CHARS = 16_384

# For each free-form value: a schema, a chat, template variables, a processor's arguments.
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 200_000
MAX_JSON_BYTES = 16_000_000
# A whole job or body: its values, and of those its lists, objects and keys.
MAX_BODY_VALUES = 3_000_000
MAX_BODY_CONTAINERS = 500_000
MAX_PREPARATION_S = 60

# In a chat, unless LIMIT_MM_PER_PROMPT says otherwise.
MAX_IMAGES = 16
MAX_IMAGE_BYTES = 30_000_000
MAX_CHAT_IMAGE_BYTES = 100_000_000
# A phone's "64 megapixels" are a little over that number.
MAX_IMAGE_PIXELS = 65_000_000
MAX_URL_CHARS = 8192
MAX_FETCH_S = 20
MAX_REDIRECTS = 5
# Decoding and encoding a chat's images, with any wait for the tower or for room.
MAX_ENCODING_S = 660
# Over all chats: the files from URLs that are held or on their way, and the chats with pixels.
MAX_FETCHED_BYTES = 2_000_000_000
MAX_DECODING_CHATS = 4

# RunPod's. It drops a larger payload without a word.
MAX_CHUNK_BYTES = 1_000_000
MAX_RESULT_BYTES = 10_000_000
# The output that a worker holds back for one call. It takes several times as much memory.
MAX_HELD_BYTES = 60_000_000
# The heartbeat's URL names each job in 47 bytes, and RunPod's gateway may allow only 16 KB.
MAX_QUEUE_JOBS = 300
# One try at posting a chunk or a result, and all its tries together.
MAX_POST_TRY_S = 30
MAX_POST_S = 120
# A call to the HTTP server, as RunPod's load balancer has it.
MAX_BODY_BYTES = 30_000_000
MAX_UPLOAD_S = 60
# Those that the HTTP server holds at once, running or waiting.
MAX_OPEN_CALLS = 4096
