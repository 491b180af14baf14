"""What an adapter on the head does to its logits, without a weight of the head's size."""

from typing import NamedTuple

from torch import Tensor


class Term(NamedTuple):
    """It adds `rows @ columns.T` to the logits, or sets `logits[..., columns] = rows`."""

    rows: Tensor
    """One for each token."""
    columns: Tensor
    """`[classes, rank]`, or the indices of distinct classes."""

    @property
    def replaces(self) -> bool:
        return not self.columns.is_floating_point()

    def applied(self, logits: Tensor) -> Tensor:
        if self.replaces:
            return logits.index_copy(-1, self.columns, self.rows)
        return (logits + self.rows @ self.columns.T).to(logits.dtype)

    def before_bias(self, bias: Tensor) -> "Term":
        """For a head that takes into its own bias one that was added after this term."""
        if not self.replaces:
            return self
        return self._replace(rows=(self.rows + bias[self.columns]).to(self.rows.dtype))

    def gradients(
        self, d_logits: Tensor, needs_rows: bool, needs_columns: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Of its two tensors. Columns that it replaces must then be zeroed for the head."""
        if self.replaces:
            return d_logits.index_select(-1, self.columns) if needs_rows else None, None
        grad = d_logits.to(self.rows.dtype)
        return (
            grad @ self.columns if needs_rows else None,
            grad.flatten(0, -2).T @ self.rows.flatten(0, -2) if needs_columns else None,
        )
