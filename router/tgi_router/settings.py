"""The limits that no flag changes."""

MAX_STOP_CHARACTERS = 1024
MAX_GRAMMAR_CHARACTERS = 500_000
MAX_REPEATED_GRAMMAR_CHARACTERS = 4_000_000  # each of a request's sequences carries a copy
MAX_ECHOED_CHARACTERS = 16_000_000  # in all of an answer's choices
MAX_ECHOED_SCORES = 2_000_000  # prompt logprobs in all of an answer's choices, with their top-n tokens
MAX_TEXT_CHARACTERS = 4_000_000  # given to the tokenizer, unless --payload-limit is more
MAX_LISTED_TOKENS = 500_000  # by /tokenize, unless --max-input-tokens is more
MAX_MODEL_CHARACTERS = 512
MAX_PATH_CHARACTERS = 4096
MAX_TOOL_NAME_CHARACTERS = 1024
MAX_ERROR_CHARACTERS = 2000
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_CHOICES = 128
MAX_MESSAGES = 8192
MAX_TOOLS = 128
MAX_EMBEDDING_INPUTS = 2048
MAX_FETCHED_BYTES = 1 << 30  # of a request's images together, since a message to the shard holds up to 2 GiB
MAX_IMAGE_REDIRECTS = 5
IMAGE_FETCH_SECONDS = 15  # for all of a request's images
MAX_JSON_STRUCTURES = 65_536  # arrays, objects and keys
MAX_HEADER_BYTES = 65_536
MAX_PIPELINED_BYTES = 1 << 20  # of requests that wait on a connection for an earlier one's answer
TGI_TOP_N_TOKENS, OPENAI_TOP_N_TOKENS = 5, 20  # the most, while --max-top-n-tokens is unset
SPARE_CONNECTIONS = 4096  # beyond --max-concurrent-requests
CLIENT_TIMEOUT_SECONDS = 60.0
CROWDED_TIMEOUT_SECONDS = 10.0  # for sending a request, when another client needs the connection's place
# Longer than the idle time of common clients and proxies, so that they close first and never race with us.
IDLE_CONNECTION_SECONDS = 75
KEEP_ALIVE_SECONDS = 15.0


class StartError(Exception):
    """The router cannot start. The message names the cause and the remedy."""
