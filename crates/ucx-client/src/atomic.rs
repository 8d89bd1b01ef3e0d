//! Atomic operations, as UCT and UCP both take them.

use crate::sys;

/// What becomes of the word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operator {
    Add,
    And,
    Or,
    Xor,
    Swap,
    /// A swap, if the word holds this.
    SwapIf(u64),
}

/// An operation on a word of a peer. The swaps must fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Atomic {
    pub operator: Operator,
    pub operand: u64,
    /// The size of the word: 4 or 8.
    pub bytes: usize,
}

impl Operator {
    /// Its codes in UCT and in UCP.
    pub(crate) fn codes(self) -> (sys::uct_atomic_op_t, sys::ucp_atomic_op_t) {
        match self {
            Self::Add => (sys::UCT_ATOMIC_OP_ADD, sys::UCP_ATOMIC_OP_ADD),
            Self::And => (sys::UCT_ATOMIC_OP_AND, sys::UCP_ATOMIC_OP_AND),
            Self::Or => (sys::UCT_ATOMIC_OP_OR, sys::UCP_ATOMIC_OP_OR),
            Self::Xor => (sys::UCT_ATOMIC_OP_XOR, sys::UCP_ATOMIC_OP_XOR),
            Self::Swap => (sys::UCT_ATOMIC_OP_SWAP, sys::UCP_ATOMIC_OP_SWAP),
            Self::SwapIf(_) => (sys::UCT_ATOMIC_OP_CSWAP, sys::UCP_ATOMIC_OP_CSWAP),
        }
    }
}
