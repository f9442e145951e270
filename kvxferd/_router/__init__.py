"""`kvxferd route`: one OpenAI endpoint in front of vLLM's prefill and decode servers."""
