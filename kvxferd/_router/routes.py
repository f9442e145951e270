"""vLLM's and SGLang's inference routes. Those that administer an engine are left out on purpose."""

from typing import Any

# Each takes `kv_transfer_params`. The value has the fields that stop it after its prefill, or is
# None if decode serves it alone.
GENERATING: dict[str, dict[str, Any] | None] = {
    "/v1/completions": {"max_tokens": 1},
    "/v1/chat/completions": {"max_tokens": 1},
    "/v1/messages": {"max_tokens": 1},
    "/v1/responses": {"max_output_tokens": 1, "store": False},
    "/v1/chat/completions/batch": None,
    "/cohere/v2/chat": None,
    "/inference/v1/generate": None,
    "/invocations": None,
}

# One decode server gets each of these as it came.
PASSED_ON = {
    "GET": ("/v1/models", "/version", "/tokenizer_info", "/ping"),
    "POST": (
        *("/tokenize", "/detokenize", "/v1/messages/count_tokens", "/ping"),
        *("/v1/completions/render", "/v1/chat/completions/render"),
        *("/v1/messages/render", "/v1/responses/render"),
        *("/v1/completions/derender", "/v1/chat/completions/derender"),
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
        *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/generative_scoring"),
        *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/decisions", "/v1/systemone"),
    ),
}

# These name a response that one of the decode servers has stored.
STORED = {"GET": r"/v1/responses/{id:[\w-]+}", "POST": r"/v1/responses/{id:[\w-]+}/cancel"}

# Each takes the bootstrap fields.
SGLANG_GENERATING = (
    *("/generate", "/v1/completions", "/v1/chat/completions"),
    *("/v1/messages", "/v1/responses"),
)
SGLANG_PASSED_ON = {
    "GET": ("/v1/models", "/model_info", "/get_model_info", "/ping"),
    "POST": (
        *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
        "/v1/messages/count_tokens",
    ),
}
