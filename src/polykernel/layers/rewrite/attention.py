"""The two places where a model goes through transformers' interfaces: making a mask, and attending."""

import ast
from dataclasses import dataclass

from ..._compat.attention import attention_implementation
from ..attention import KIND, is_mask_function, mask_function_for
from ..attention.widening import widening_attention_for
from ..recurrent import (
    CONV,
    Decoder,
    has_attention,
    has_only_our_recurrences,
    is_recurrent_mask_function,
    recurrent_mask_function_for,
)
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .lift import global_value
from .patch import Patch

_WHEN = "torch's kernels, for padded, packed and windowed batches"


@dataclass(frozen=True)
class MaskFunction(Fusion):
    """A mention of `create_causal_mask` or one of its kin, by itself or in a lambda."""

    ops = ("global", "barrier")

    mention: ast.Name
    for_recurrences: tuple[str, Decoder] | None = None  # With the name of `**kwargs`.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        mention = node.syntax
        if isinstance(mention, ast.Lambda) and not ast.unparse(mention.args):
            mention = getattr(mention.body, "func", None)
        code = scope.function.__code__
        if not isinstance(mention, ast.Name) or mention.id in (*code.co_varnames, *code.co_cellvars):
            return None
        function, keywords = global_value(scope.function, (mention.id,)), scope.graph.source.tree.args.kwarg
        if is_recurrent_mask_function(function) and keywords is not None:
            has_plain_masks = any(map(is_mask_function, [*scope.function.__globals__.values()]))
            decoder = Decoder(
                has_only_our_recurrences(scope.function), has_plain_masks, has_attention(scope.module)
            )
            return Finding(None, cls(node, mention, (keywords.arg, decoder)), serves=CONV)
        return Finding(None, cls(node, mention), serves=KIND) if is_mask_function(function) else None

    def rewrite(self, patch: Patch) -> None:
        copies = patch.local("copies", "{}")
        stand_in = f"{patch.name(mask_function_for)}(MODULE, ORIGINAL, {copies})"
        if self.for_recurrences:
            (keywords, decoder), function = self.for_recurrences, patch.name(recurrent_mask_function_for)
            stand_in = f"{function}(MODULE, ORIGINAL, {keywords}, {copies}, {patch.name(decoder)})"
        patch.replace_syntax(self.mention, stand_in)


@dataclass(frozen=True)
class AttentionCall(Fusion):
    """`function(self, q, k, v, mask, ...)`, where the function may be from `ALL_ATTENTION_FUNCTIONS`."""

    ops = ("call",)

    mask: str

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if node.callee is None or not any(is_looked_up(each, scope) for each in node.callee.sources()):
            return None
        given = node.syntax.args
        masks = [*given[4:], *(each.value for each in node.syntax.keywords if each.arg == "attention_mask")]
        if (
            len(masks) != 1
            or not isinstance(masks[0], ast.Name)
            or any(isinstance(each, ast.Starred) for each in given)
        ):
            return Finding(KIND, reason="its attention function gets no mask, or a mask that it has computed")
        implementation = attention_implementation(vars(scope.module).get("config"))
        remark = (
            _WHEN
            if implementation in ("sdpa", None)
            else f"only once attn_implementation is 'sdpa', not {implementation!r}"
        )
        return Finding(KIND, cls(node, masks[0].id), remark)

    def rewrite(self, patch: Patch) -> None:
        query = next((each.id for each in self.node.syntax.args[1:2] if isinstance(each, ast.Name)), None)
        stand_in = f"{patch.name(widening_attention_for)}(MODULE, ORIGINAL, {self.mask}, {query})"
        patch.replace_syntax(self.node.syntax.func, stand_in)


def is_looked_up(node: Node, scope: Scope) -> bool:
    """As in `table.get_interface(name, default)` and `table[name]`."""
    owners = (
        node.callee.args if node.op == "call" and node.callee else node.args if node.op == "getitem" else []
    )
    cls = type(scope.resolve(owners[0])) if owners else object
    return cls.__name__ == "AttentionInterface" and cls.__module__.startswith("transformers.")
