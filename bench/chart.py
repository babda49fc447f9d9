"""Draws speed ratios as bars on a logarithmic axis."""

import math

ROW, LEFT, TOP, DECADE = 18, 240, 46, 150


def draw(ratios: dict[str, float]) -> str:
    """An SVG document. Bars start at 1, which is PyTorch's speed."""
    decades = max(1, math.ceil(math.log10(max(ratios.values()))))
    width, bottom = LEFT + decades * DECADE + 60, TOP + ROW * len(ratios)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="16" font-weight="bold">PyTorch\'s time over meshgrad\'s</text>',
    ]
    for decade in range(decades + 1):
        x = LEFT + decade * DECADE
        lines.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ccc"/>')
        lines.append(f'<text x="{x}" y="{TOP - 9}" text-anchor="middle">{10**decade}×</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, length = TOP + row * ROW, math.log10(ratio) * DECADE
        lines.append(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>')
        lines.append(f'<path d="M{LEFT} {y + 8}h{length:.1f}" stroke="#2b6cb0" stroke-width="12"/>')
        lines.append(f'<text x="{LEFT + max(length, 0) + 5:.1f}" y="{y + 12}">{ratio:.3g}×</text>')
    return "\n".join([*lines, "</svg>\n"])
