"""OpenAI's chat API, for agents that know nothing of Shoal."""

from shoal.rollouts._endpoint.server import Endpoint

__all__ = ["Endpoint"]
