"""The divergence's arguments, in groups. The fields' names are those of the operator's schema."""

from typing import NamedTuple

from torch import Tensor

Transform = tuple[float, float | None]
"""The scale and the cap of a model's logits."""


class Teacher(NamedTuple):
    """As `Head`."""

    teacher_input: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None


class Mixture(NamedTuple):
    """The scales and caps are as in `Formula`, and include the temperature."""

    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float

    @classmethod
    def of(cls, beta: float, temperature: float, student: Transform, teacher: Transform) -> "Mixture":
        return cls(float(beta), *((each or 0.0) / temperature for each in (*student, *teacher)))

    def swapped(self) -> "Mixture":
        """The same divergence, with the teacher in the student's place."""
        return Mixture(1 - self.beta, *self[3:], *self[1:3])
