"""The table of 64-bit integers in which the backend describes a sweep to the compiled walker.

It holds a header, the shape of the space of lanes, and a row for each column that is loaded or stored.
Rows come in this order: loaded once, inputs, outputs, stored once, and the edges of lagged inputs.
"""

from ._target import LANES

BEGIN, STEPS, END = range(3)  # The addresses of the program's inner loops.
ROW, RANK, STEP_COUNT, LAGGED = range(3, 7)  # Vectors are cut from rows of lanes, and none crosses into the next.
BLOCK, TILE, WIDTH = range(7, 10)  # The steps and vectors of one call, and the lanes of a vector.
FRAME, BUFFERS, BUFFER_SIZE, CURSORS, INDICES, INDICES_SIZE, ADDRESSES = range(10, 17)  # In the scratch memory.
INPUTS, OUTPUTS, STORED, EDGES = range(17, 21)  # The first row of each kind.
SHAPE = 21

# A row. It ends with a stride for each axis of lanes.
(WORD, IS_NUMBER, OFFSET, TIME, ITEM, PLACE, MOVER, BY_LANES, EDGE, EDGE_CHUNK, EDGE_STEP, STRIDES) = range(12)

AXIS = 16 * LANES  # Bytes for a word of each lane, with room for a whole vector that starts at any of them.
STAGED_STEPS = 64  # How many steps are gathered at once, of lanes that are not neighbours in memory.
