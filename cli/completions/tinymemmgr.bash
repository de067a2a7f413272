# Loads the completions of the tinymemmgr command on PATH.
eval "$(tinymemmgr completions bash)"
