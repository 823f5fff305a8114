"""SkyRL's generator, with the rollouts of each training batch allocated by a strategy."""

from vigor_integrations._support import require_version

require_version("skyrl", "0.3")

from vigor_integrations.skyrl.entrypoint import main  # noqa: E402
from vigor_integrations.skyrl.generator import VigorGenerator  # noqa: E402

__all__ = ["VigorGenerator", "main"]
