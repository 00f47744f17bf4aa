# Statistics and Markdown for the reports.

def median:
  if length == 0 then error("a contender gave no figure for one of the cases") else . end
  | sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;

def geometric_mean: map(log) | add / length | exp;

def fixed($digits):
  (fabs * pow(10; $digits) | round | tostring) as $whole
  | ("0" * ([$digits + 1 - ($whole | length), 0] | max) + $whole) as $padded
  | (if . < 0 then "-" else "" end)
    + if $digits == 0 then $padded else "\($padded[:-$digits]).\($padded[-$digits:])" end;

# Rounded towards the worse side, so that a ratio never reads as a mark that it missed.
def at_least: "\(. * 100 | floor / 100 | fixed(2))x";
def at_most: "\(. * 100 | ceil / 100 | fixed(2))x";

def with_range($digits): "\(median | fixed($digits)) (\(min | fixed($digits)) to \(max | fixed($digits)))";

def verdict: if . then "yes" else "**no**" end;

def row: "| \(join(" | ")) |";
def table($heads; rows): ($heads | row), "|\("---|" * ($heads | length))", (rows | row), "";

def setting($host; rows):
  "## Setting", "",
  table(["What", "Value"];
    ["CPU", $host.cpu],
    ["Kernel", $host.kernel],
    ["Host pages", "\($host.page_bytes) B; \($host.huge_pages) huge pages reserved; transparent huge pages: \($host.transparent)"],
    ["spinverbs", "commit \($host.commit), rustc \($host.rustc), default target CPU"],
    rows,
    ["Date", $host.date]);
