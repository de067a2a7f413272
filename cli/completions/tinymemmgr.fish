# Loads the completions of the tinymemmgr command on PATH.
tinymemmgr completions fish | source
