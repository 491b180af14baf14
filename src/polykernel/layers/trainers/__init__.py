"""`kernelize(trainer)`: the models of a Trainer of transformers or TRL, and its own way to the loss."""

from .chunked_head import with_our_head
from .joining import entries_of, join, leave
from .models import is_trainer, models_of
