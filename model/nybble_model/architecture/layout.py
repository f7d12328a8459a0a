"""The tensors that a model's files must hold, and their shapes."""

from dataclasses import dataclass, field, replace

from nybble_model.architecture.draft_head import DraftHeadSpec
from nybble_model.architecture.spec import ModelSpec
from nybble_model.architecture.state import ConvState


@dataclass(frozen=True, slots=True, kw_only=True)
class Names:
    """How a family's files name and store what lies outside the layers."""

    prefix: str  # of the base model; some files leave it out
    embedding: str
    head: str
    position_embedding: str | None = None
    transposed: bool = False  # the layers' dense matrices are stored [K, N]
    skippable: tuple[str, ...] = ()  # fnmatch patterns of tensors that the files may hold and nothing reads


@dataclass(frozen=True, slots=True)
class Layout:
    """A model's spec with the names of its tables. A part is a layer's index, or None for what lies outside."""

    spec: ModelSpec
    names: Names
    draft_head: DraftHeadSpec | None = None  # that the files may hold too. It is in no part.

    @property
    def head(self) -> str:
        """The module whose matrix gives the logits."""
        return self.names.embedding if self.spec.tie_word_embeddings else self.names.head

    @property
    def token_tables(self) -> list[str]:
        """The modules whose rows are looked up by token: the embedding, and any table of per-layer embeddings."""
        second = self.spec.layer_embedding
        return [self.names.embedding] if second is None else [self.names.embedding, second.table]

    @property
    def unquantized(self) -> list[str]:
        """The small matrices outside the layers, which the quantizer copies as they are."""
        modules = [self.names.position_embedding] if self.names.position_embedding else []
        if self.spec.layer_embedding is not None:
            modules.append(self.spec.layer_embedding.projection)
        return modules

    def is_transposed(self, module: str) -> bool:
        """Whether the module's dense matrix is stored [K, N]."""
        return self.names.transposed and module not in self.matrices(None)

    def parts(self) -> list[int | None]:
        """Every layer's index, and then None."""
        return [*range(self.spec.num_layers), None]

    def matrices(self, part: int | None) -> dict[str, tuple[int, int]]:
        """The (N, K) of each matrix, by module."""
        spec = self.spec
        if part is not None:
            return {module: site.shape(module) for site in spec.layers[part].sites for module in site.modules}
        shapes = dict.fromkeys((self.names.embedding, self.head), (spec.vocab_size, spec.hidden_size))
        if self.names.position_embedding:
            shapes[self.names.position_embedding] = (spec.max_position_embeddings, spec.hidden_size)
        if spec.layer_embedding is not None:
            shapes[spec.layer_embedding.table] = (spec.vocab_size, spec.layer_embedding.total_width)
            shapes[spec.layer_embedding.projection] = (spec.layer_embedding.total_width, spec.hidden_size)
        return shapes

    def vector_shapes(self, part: int | None) -> dict[str, tuple[int, ...]]:
        """The stored shape of each of `vectors`. Only a convolution's weight has more than one axis."""
        shapes: dict[str, tuple[int, ...]] = {name: (length,) for name, length in self.vectors(part).items()}
        if part is not None:
            states = self.spec.layers[part].recurrent_states
            shapes |= {state.weight: state.weight_shape for state in states if isinstance(state, ConvState)}
        return shapes

    def vectors(self, part: int | None) -> dict[str, int]:
        """The number of elements in each tensor that is not a matrix, such as a norm's weight or a bias, by name."""
        if part is None:
            second = self.spec.layer_embedding
            return self.spec.final_norm.vectors | ({} if second is None else second.norm.vectors)
        layer = self.spec.layers[part]
        lengths: dict[str, int] = {}
        for sublayer in layer.sublayers:
            for norm in sublayer.norms:
                lengths |= norm.vectors
            lengths |= sublayer.mixer.vectors
            if sublayer.stream_scale is not None:
                lengths[sublayer.stream_scale] = 1
        for site in layer.sites:
            for module, projections in site.modules.items():
                if projections[0].linear.bias:
                    lengths[f"{module}.bias"] = site.shape(module)[0]
        return lengths


@dataclass(frozen=True, slots=True)
class DraftHeadLayout(Layout):
    """A multi-token-prediction head as a model of one layer, with the embedding and output matrix of its own model."""

    own: DraftHeadSpec = field(kw_only=True)

    @staticmethod
    def of(model: Layout) -> "DraftHeadLayout":
        """The layout of a model's `draft_head`."""
        head = model.draft_head
        assert head is not None
        spec = replace(model.spec, layers=(head.layer,), final_norm=head.final_norm)
        return DraftHeadLayout(spec, model.names, own=head)

    @property
    def unquantized(self) -> list[str]:
        return [self.own.projection]

    def matrices(self, part: int | None) -> dict[str, tuple[int, int]]:
        shapes = Layout.matrices(self, part)
        if part is None:
            shapes[self.own.projection] = (self.spec.hidden_size, 2 * self.spec.hidden_size)
        return shapes

    def vectors(self, part: int | None) -> dict[str, int]:
        lengths = Layout.vectors(self, part)
        if part is None:
            lengths = lengths | self.own.embedding_norm.vectors | self.own.hidden_norm.vectors
        return lengths
