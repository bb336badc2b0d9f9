"""Defines the tree of a checkpoint's tensors, whose rows show as many facts as its width allows."""

from rich.style import Style
from rich.text import Text
from textual.widgets import Tree
from textual.widgets.tree import TreeNode

from maxdeck.engine.text import size
from maxdeck.tui.render.figures import bar
from maxdeck.tui.render.table import shortened_string
from maxdeck.tui.render.tensors import Node

_ROOMY_WIDTH = 80
_BAR_WIDTH = 12


class TensorTree(Tree[Node]):
    """Shows each tensor's shape at the right edge. A wide tree adds its dtype, its size and its share of the bytes."""

    def render_label(self, node: TreeNode[Node], base_style: Style, style: Style) -> Text:
        """Renders a row to the tree's width. A name that does not fit loses its facts, and then its middle."""
        label = super().render_label(node, base_style, style)
        width = self.size.width - 1 - self.guide_depth * _depth(node)  # One column is for the scroll bar.
        if node.data is None or width <= 4:
            return label
        if label.cell_len > width:
            return label[:2].append(shortened_string(label.plain[2:], width - 2), style)
        facts = self._facts(node.data)
        gap = width - label.cell_len - facts.cell_len
        return Text.assemble(label, " " * gap, facts) if gap >= 1 else label

    def _facts(self, node: Node) -> Text:
        is_leaf = bool(node.entries) and not node.children
        many = f" x{len(node.entries)}" if len(node.entries) > 1 else ""
        facts = Text(f"{node.entries[0].shape}{many}" if is_leaf else "", "dim")
        if self.size.width < _ROOMY_WIDTH or not (self.root.data and self.root.data.bytes):
            return facts
        dtype = node.entries[0].dtype if is_leaf else ""
        share = bar(node.bytes / self.root.data.bytes, _BAR_WIDTH, "cyan")
        return Text.assemble(facts, (f"  {dtype:<8} ", "dim"), f"{size(node.bytes):>9} ", share)


def _depth(node: TreeNode[Node]) -> int:
    return 1 + _depth(node.parent) if node.parent else 0
