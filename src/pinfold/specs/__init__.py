"""Pydantic models of the YAML files that people edit. Unknown keys are errors."""

from pinfold.specs.agents import AgentSpec, McpServer, ParamError
from pinfold.specs.base import NAME, Reference, Spec
from pinfold.specs.indexes import Chunking, IndexSpec
from pinfold.specs.params import FlowSection, RunSettings
from pinfold.specs.pointers import Pointer, Price, Weights
from pinfold.specs.policies import Budget, Check, JudgeCheck, Policy, Rule, SecretVariables
from pinfold.specs.suites import Factors, Suite

__all__ = [
    "NAME",
    "AgentSpec",
    "Budget",
    "Check",
    "Chunking",
    "Factors",
    "FlowSection",
    "IndexSpec",
    "JudgeCheck",
    "McpServer",
    "ParamError",
    "Pointer",
    "Policy",
    "Price",
    "Reference",
    "Rule",
    "RunSettings",
    "SecretVariables",
    "Spec",
    "Suite",
    "Weights",
]
