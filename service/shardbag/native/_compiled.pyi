from shardbag.native.twin_bags import ByteBuffer as ByteBuffer
from shardbag.native.twin_bags import check_bags as check_bags
from shardbag.native.twin_bags import join_bags as join_bags
from shardbag.native.twin_bags import scatter as scatter
from shardbag.native.twin_bags import take_bags as take_bags
from shardbag.native.twin_keys import find_keys as find_keys
from shardbag.native.twin_keys import mix_keys as mix_keys
from shardbag.native.twin_places import copy_runs as copy_runs
from shardbag.native.twin_places import find_places as find_places
from shardbag.native.twin_rows import are_finite as are_finite
from shardbag.native.twin_rows import gather as gather
from shardbag.native.twin_rows import place as place
from shardbag.native.twin_rows import pool as pool

INSTRUCTIONS: str
