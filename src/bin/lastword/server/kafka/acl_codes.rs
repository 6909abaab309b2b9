//! The entries of the access control list, in Kafka's numbers.

use crate::model::Operation;

pub fn operation_code(operation: Operation) -> i8 {
    operation as i8 + 2
}
