"""Texts on which tokenizers tend to go wrong."""

import random

TEXTS = [
    "",
    " ",
    "Hello, world! It's 3.14; they'll say I'M here, we've 1,000,000 o'clock's ''s.",
    "Café naïve Ångström, cafe\u0301 nai\u0308ve; İstanbul ıI ẞß ǅ ΟΔΥΣΣΕΥΣ ﬁne Ｆｕｌｌ Tiếng Việt",
    "你好，世界。日本語のテキスト、ガギグ ｶﾀｶﾅ 한국어 문장 \U00020000\U0002b820\U0002b920 \uf900",
    "😀😀 👩\u200d👩\u200d👧 🇫🇷 👍🏽 ❤\ufe0f 1\ufe0f\u20e3 🫠 a😀b",
    "a  b   c\t\td \t e\n\n\nf \r\n g\r\rh    ",
    "no\u00a0break \u00a0 em\u2003\u2003space\u3000wide \u180e x\u2028y\u2029z \u0085 "
    "n\u200bzero\ufeffwidth soft\u00adhyphen",
    "control\x00 \x01\x0b\x0c\x1c\x1f\x7f \ufffd \ue000 \u0378 end",
    "one<|endoftext|>two <|endoftext|> <|endoftext|><|endoftext|> <|endoftext <|ENDOFTEXT|>",
    "[CLS] a [MASK]b[SEP] [mask] [[PAD]] [UNK [unused1] ##ing",
    "Привет, мир! مرحبا بالعالم שָׁלוֹם नमस्ते दुनिया สวัสดี ١٢٣ ½ ² Ⅷ",
    '$5+3^2=`x`|~y <a href="\\n">“quoted” — «so» … ¿qué? §1 €2 \u1fef \u037e',
    "a" * 100 + " " + "a" * 101 + " " + "é" * 100 + " " + "=" * 70 + " " * 70 + "0" * 70,
]


def shuffled(count: int, seed: int) -> list[str]:
    """Random runs of short pieces of TEXTS."""
    source = random.Random(seed)

    def piece() -> str:
        text = source.choice(TEXTS)
        start = source.randrange(len(text) + 1)
        return text[start : start + source.choice([1, 2, 3, 6, 20])]

    return ["x" + "".join(piece() for _ in range(source.randrange(30))) for _ in range(count)]
