"""A log in Taobao's layout: user, item, category, behaviour and time, without a header."""

from pathlib import Path

rows = (f"{n // 6},{1000 + n % 25},7,pv,{1511544070 + n}\n" for n in range(120))
Path("UserBehavior.csv").write_text("".join(rows))
