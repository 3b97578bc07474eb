"""What the families of text encoders share: which heads they have, and which configs they refuse."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from despina.engine.config.recipe import Dense, Head, HeadStep, Recipe
from despina.engine.models.classifiers import architecture_of
from despina.engine.models.family import Family
from despina.engine.models.unread_keys import check_own_encoder

# A family renames a head's tensors to start with this. They are loaded with the recipe, or not at all.
SKIPPED = "head."


class EncoderFamily(Family):
    """A model that reads each input whole, and gives vectors or scores."""

    def load_config(self) -> Any:
        config = super().load_config()
        check_own_encoder(config)
        return config

    @property
    def generates(self) -> bool:
        return False

    @abstractmethod
    def sequence_head(self) -> Head:
        """Return the head of transformers' `ForSequenceClassification` class."""

    def token_steps(self) -> tuple[HeadStep, ...]:
        """Return the layers of transformers' `ForTokenClassification` class."""
        return (self.classifier("classifier"),)

    def classifier(self, name: str) -> Dense:
        """Describe the layer that gives a score to each label."""
        config = self.config
        return Dense(name=name, in_size=config.hidden_size, out_size=config.num_labels, has_bias=True)

    def own_recipe(self) -> Recipe:
        """Return the head that the architecture names. Any other embeds by its first token, as in vLLM."""
        architecture = architecture_of(self.config)
        if architecture.endswith("ForSequenceClassification"):
            return Recipe(heads={"classify": self.sequence_head()})
        if architecture.endswith("ForTokenClassification"):
            head = Head(size=self.config.num_labels, steps=self.token_steps(), activation="softmax")
            return Recipe(heads={"token_classify": head})
        each_token = Head(size=self.config.hidden_size)
        return Recipe(heads={"embed": replace(each_token, modes=("cls",)), "token_embed": each_token})

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith(SKIPPED):
            return []
        return [(name, weight)]
