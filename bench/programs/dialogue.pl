# Usage: perl dialogue.pl SEED SCALE
# Writes lines of dialogue, indexes their words, and rewrites lines at random.

use strict;
use warnings;

my ($seed, $scale) = @ARGV;
srand $seed;
my (@lines, %lines_with);
my $count = 1 + int(8000 * $scale);
my $checksum = 0;

for (1 .. 5 * $count) {
    my $id = int rand $count;
    if (my $old = $lines[$id]) {
        delete $lines_with{$_}{$id} for @{ $old->{words} };
        $checksum += length $old->{text};
    }
    my $text = join ' ', map { 'word' . int rand 5000 } 0 .. rand 12;
    $lines[$id] = { text => $text, words => [ split / /, $text ] };
    $lines_with{$_}{$id} = 1 for @{ $lines[$id]{words} };
}
print "$checksum\n";
