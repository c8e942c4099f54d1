"""What a spec file may say. These classes are also the source of the JSON Schema."""

from blockc.spec.schema.block import (
    AttentionChanges,
    BlockSection,
    ConvolutionSection,
    CrossAttentionSection,
    FeedForwardSection,
    NormSection,
)
from blockc.spec.schema.fields import MAX_LAYERS, MAX_TOKENS, Section
from blockc.spec.schema.head import HeadSection
from blockc.spec.schema.sources import FamilySection, LayoutSection, LoraAdapterSection, SourceSection
from blockc.spec.schema.stack import EmbeddingsSection, EncoderSection, PositionsSection, ScalingSection
from blockc.spec.schema.whole import SpecSection, json_schema

__all__ = [
    "MAX_LAYERS",
    "MAX_TOKENS",
    "AttentionChanges",
    "BlockSection",
    "ConvolutionSection",
    "CrossAttentionSection",
    "EmbeddingsSection",
    "EncoderSection",
    "FamilySection",
    "FeedForwardSection",
    "HeadSection",
    "LayoutSection",
    "LoraAdapterSection",
    "NormSection",
    "PositionsSection",
    "ScalingSection",
    "Section",
    "SourceSection",
    "SpecSection",
    "json_schema",
]
