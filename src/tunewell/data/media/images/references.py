"""To be deleted: use `IMAGES`, `data.media.kinds` and `data.media.references`."""

from tunewell.data.media import kinds, references
from tunewell.data.media.images.kind import IMAGES

USUAL_COLUMNS = IMAGES.usual_columns
listed_in = references.listed_in
folder_for = references.folder_for
content_of = IMAGES.content_of
title_of = IMAGES.title_of
is_part = IMAGES.is_part
find_columns = IMAGES.find_columns
as_text = kinds.as_text
without_content = kinds.without_content
