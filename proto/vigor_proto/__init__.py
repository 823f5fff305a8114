"""The wire types of the allocator and the verifier."""

from vigor_proto.base import Method
from vigor_proto.batches import Batch, BatchProgress, Message, Prior, Prompt, Sampling
from vigor_proto.episodes import AgentRef, EpisodeLimits
from vigor_proto.errors import VigorError
from vigor_proto.plan import PlanPrompt, PlanReply, PlanRequest
from vigor_proto.policy import Canary, Engine, Policy, PolicyUpdate
from vigor_proto.rewards import Reward
from vigor_proto.rollout import MaskedSequence, Rollout, Span, Turn
from vigor_proto.stream import Group, RewardRequest, Summary
from vigor_proto.tasks import (
    ChoiceTask,
    CodeTask,
    CustomTask,
    EpisodeTask,
    ExternalTask,
    FormatTask,
    GymTask,
    JudgeTask,
    LengthTask,
    MathTask,
    PartsTask,
)
from vigor_proto.verify import Verdict, VerifyItem

__all__ = [
    "AgentRef",
    "Batch",
    "BatchProgress",
    "Canary",
    "ChoiceTask",
    "CodeTask",
    "CustomTask",
    "Engine",
    "EpisodeLimits",
    "EpisodeTask",
    "ExternalTask",
    "FormatTask",
    "Group",
    "GymTask",
    "JudgeTask",
    "LengthTask",
    "MaskedSequence",
    "MathTask",
    "Message",
    "Method",
    "PartsTask",
    "PlanPrompt",
    "PlanReply",
    "PlanRequest",
    "Policy",
    "PolicyUpdate",
    "Prior",
    "Prompt",
    "Reward",
    "RewardRequest",
    "Rollout",
    "Sampling",
    "Span",
    "Summary",
    "Turn",
    "Verdict",
    "VerifyItem",
    "VigorError",
]
