"""Tool calls in the model's own format. A grammar holds every call to its tool's schema, and a parser reads it back."""

from tgi_router.chat.tools.parser import CallParser
from tgi_router.chat.tools.plan import ToolPlan, plan_tools

__all__ = ["CallParser", "ToolPlan", "plan_tools"]
