"""verl's agent loop manager, with the rollouts of each training batch allocated by a strategy."""

from vigor_integrations._support import require_version

require_version("verl", "0.9")

from vigor_integrations.verl.manager import VigorAgentLoopManager  # noqa: E402

__all__ = ["VigorAgentLoopManager"]
